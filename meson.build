project(
  'tensorpier', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>= 1.0.0',
  default_options: ['c_std=gnu11', 'cpp_std=gnu++17', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DTPIER_BUILD_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments(
    '-Wformat=2', '-Wmissing-prototypes', '-Wshadow', '-Wstrict-prototypes', '-Wundef', '-Wvla',
    '-Wwrite-strings', '-ffp-contract=off',
  ),
  language: 'c',
)

threads = dependency('threads')
dl = dependency('dl')

dlpack = declare_dependency(
  compile_args: get_option('dlpack_include') == '' ? [] : '-isystem' + get_option('dlpack_include'),
)
cc.has_header('dlpack/dlpack.h', dependencies: dlpack, required: true)
cc.has_header('bsd/sys/tree.h', required: true)

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
have_cuda = nvcc.found()
cuda_headers = declare_dependency()
if have_cuda
  subdir('gpu/toolkit')
endif

root_include = include_directories('.')
internal_library = {'pic': true, 'gnu_symbol_visibility': 'hidden'}

subdir('util')
subdir('proto')
subdir('gpu')
subdir('copy')
subdir('daemon')
subdir('client')

check = dependency('check', required: get_option('tests'))
if check.found()
  subdir('tests')
endif
if not get_option('tests').disabled()
  subdir('bench')
  subdir('examples')
endif

summary({'CUDA': have_cuda}, bool_yn: true)
