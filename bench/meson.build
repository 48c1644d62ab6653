executable(
  'bench',
  'batches.c', 'get.c', 'harness.c', 'idle.c', 'main.c', 'publish.c',
  c_args: '-DTPIERD="@0@"'.format(tpierd.full_path()),
  dependencies: [tpier_static, util],
)

subdir('channels')
