# nvcc on PATH may be a link or a wrapper, so ask it where its headers are.
steps = run_command(nvcc, '--dryrun', '-E', '-x', 'cu', '/dev/null', check: true).stderr()
cuda_library_dirs = []
if steps.contains('INCLUDES="-I')
  # From CUDA 13, libcu++ has a directory of its own.
  include_dir = steps.split('INCLUDES="-I')[1].split('"')[0]
  cuda_headers = declare_dependency(
    compile_args: ['-isystem' + include_dir, '-isystem' + include_dir / 'cccl'],
  )
  cuda_library_dirs += import('fs').parent(include_dir) / 'lib'
endif

# sm_100 and sm_120 need 12.8.
cuda_version = cc.get_define('CUDA_VERSION', prefix: '#include <cuda.h>', dependencies: cuda_headers)
if cuda_version.to_int() < 12080
  if get_option('cuda').enabled()
    error('GPU support needs CUDA Toolkit 12.8 or later')
  endif
  warning('Building without GPU support, which needs CUDA Toolkit 12.8 or later')
  have_cuda = false
endif
