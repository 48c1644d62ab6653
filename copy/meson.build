copy_sources = [
  'copy.c', 'device.c',
  'host.c', 'plan.c', 'tile_portable.c',
]

vector_kernels = []
if host_machine.cpu_family() == 'x86_64'
  vector_kernels += static_library(
    'copy_avx2', 'tile_avx2.c', c_args: '-mavx2', dependencies: proto, kwargs: internal_library,
  )
endif

subdir('device')

copy_library = static_library(
  'copy',
  copy_sources, device_sources, 'batch.c', 'footprint.c', 'stage.c',
  c_args: '-DHAVE_CUDA=@0@'.format(have_cuda.to_int()),
  link_whole: vector_kernels,
  dependencies: gpu,
  kwargs: internal_library,
)
copy = declare_dependency(
  link_with: copy_library,
  dependencies: gpu,
)
