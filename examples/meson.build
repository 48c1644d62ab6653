foreach name : ['camera', 'demo', 'permute_weight', 'stream']
  executable(name, name + '.c', dependencies: tpier_static)
endforeach

if not have_cuda
  subdir_done()
endif

cuda_runtime = [
  cc.find_library('cudart_static', dirs: cuda_library_dirs), cc.find_library('rt'), cuda_headers,
  threads, dl,
]
executable('open_ipc_handle', 'open_ipc_handle.c', dependencies: cuda_runtime)

# Without exceptions and guarded statics, it needs no C++ library.
executable(
  'mdspan',
  custom_target(
    input: 'mdspan.cu',
    output: 'mdspan.o',
    depfile: 'mdspan.o.d',
    command: [
      nvcc, '-c', '-std=c++17', '--gpu-architecture=compute_75',
      '-Xcompiler=-fPIE,-fno-exceptions,-fno-threadsafe-statics',
      get_option('werror') ? ['--Werror=all-warnings'] : [],
      dlpack_include == '' ? [] : ['-isystem', dlpack_include],
      '-I', meson.project_source_root() / 'client/include',
      '-I', meson.project_source_root() / 'util/include',
      '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@',
    ],
  ),
  link_language: 'c',
  dependencies: [tpier_static, cuda_runtime],
)
