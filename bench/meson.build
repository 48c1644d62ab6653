bench_args = [
  '-DTPIERD="@0@"'.format(tpierd.full_path()),
  '-DMANAGER="@0@"'.format(stand_in_manager.full_path()),
  '-DHAVE_SYSTEMD=@0@'.format(have_systemd.to_int()),
]
executable(
  'bench',
  'batches.c', 'get.c', 'harness.c', 'idle.c', 'main.c', 'publish.c', 'restart.c', 'scale.c',
  'growth/clients.c', 'growth/measure.c', 'growth/records.c', 'growth/waiters.c',
  c_args: bench_args,
  dependencies: [tpier_static, proto],
)

if have_cuda
  add_languages('cpp', native: false)
  executable(
    'mdspan', 'harness.c', 'mdspan.cpp',
    c_args: bench_args,
    dependencies: [tpier_static, util, cuda_headers],
  )
endif

subdir('channels')
