daemon_path = '-DTPIERD="@0@"'.format(tpierd.full_path())
executable(
  'bench',
  'batches.c', 'get.c', 'harness.c', 'idle.c', 'main.c', 'publish.c', 'scale.c',
  c_args: daemon_path,
  dependencies: [tpier_static, util],
)

if have_cuda
  add_languages('cpp', native: false)
  executable(
    'mdspan', 'harness.c', 'mdspan.cpp',
    c_args: daemon_path,
    dependencies: [tpier_static, util, cuda_headers],
  )
endif

subdir('channels')
