copy_sources = [
  'copy.c', 'device.c', 'device_plan.c', 'pieces.c',
  'host.c', 'kernel_image.c', 'launch.c', 'plan.c', 'tile_portable.c',
]

vector_kernels = []
if host_machine.cpu_family() == 'x86_64'
  vector_kernels += static_library(
    'copy_avx2', 'tile_avx2.c', c_args: '-mavx2', dependencies: proto, kwargs: internal_library,
  )
endif

kernel_source = files('kernels.cu')
if have_cuda
  # Machine code for each generation, and PTX that the driver compiles for any other.
  targets = ['-gencode=arch=compute_75,code=compute_75']
  foreach sm : ['75', '80', '90', '100', '120']
    targets += '-gencode=arch=compute_@0@,code=sm_@0@'.format(sm)
  endforeach

  kernels_fatbin = custom_target(
    input: kernel_source,
    output: 'kernels.fatbin',
    depfile: 'kernels.fatbin.d',
    command: [
      nvcc, '-fatbin', '-std=c++17', '--fmad=false', '-Xfatbin=-compress-all', targets,
      get_option('werror') ? ['--Werror=all-warnings'] : [],
      '-I', meson.project_source_root(), '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@',
    ],
  )
  copy_sources += custom_target(
    input: kernels_fatbin,
    output: 'kernels_fatbin.h',
    capture: true,
    command: [
      find_program('bin2c', import('fs').parent(nvcc.full_path()) / 'bin2c'),
      '--const', '--static', '--type', 'longlong', '--name', 'kernels_fatbin', '@INPUT@',
    ],
  )
endif

copy_library = static_library(
  'copy',
  copy_sources, 'batch.c', 'footprint.c', 'stage.c',
  c_args: '-DHAVE_CUDA=@0@'.format(have_cuda.to_int()),
  link_whole: vector_kernels,
  dependencies: gpu,
  kwargs: internal_library,
)
copy = declare_dependency(
  link_with: copy_library,
  dependencies: gpu,
)
