jansson = dependency('jansson', version: '>= 2.11', static: for_wheel)

tpier_cli = executable(
  'tpier',
  'arguments.c', 'base.c', 'document.c', 'main.c', 'phrase.c', 'selection.c', 'slice.c',
  'commands/cp.c', 'commands/get.c', 'commands/ls.c', 'commands/put.c', 'commands/rm.c',
  'commands/show.c', 'commands/stats.c', 'commands/stop.c',
  'display/scalar.c', 'display/table.c', 'display/values.c',
  'files/input.c', 'files/load.c', 'files/manifest.c', 'files/npy.c', 'files/npy_header.c',
  'files/output.c', 'files/packed.c', 'files/safetensors_read.c', 'files/safetensors_write.c',
  'files/temporary.c',
  dependencies: [tpier_static, jansson, cc.find_library('m')],
  install: true,
)
