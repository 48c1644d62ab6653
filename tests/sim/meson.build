subdir('driver')

# Tests that use this must list cuda_sim under `depends`.
cuda_sim_dir_arg = '-DCUDA_SIM_DIR="@0@"'.format(cuda_sim_dir)
sim_framework = declare_dependency(
  link_with: static_library(
    'sim_framework', 'framework.c',
    c_args: cuda_sim_dir_arg,
    dependencies: [runner, util, cuda_headers, dl],
  ),
  compile_args: cuda_sim_dir_arg,
  dependencies: [runner, util, cuda_headers, dl],
)

# Each mutant is the whole simulator, with its soname, round kernels that have one fault.
mutate = find_program('mutate.sh')
mutants = []
foreach name : ['first_barrier', 'second_barrier', 'rows_bound', 'transpose_bound', 'general_bound']
  mutated = custom_target(
    input: kernel_source,
    output: name + '.cu.h',
    command: [mutate, name, '@INPUT@', '@OUTPUT@'],
  )
  mutants += shared_module(
    name, sim_kernels, mutated,
    name_prefix: '',
    objects: cuda_sim.extract_objects(sim_sources),
    cpp_args: sim_cpp_args + '-DKERNEL_SOURCE="@0@.cu.h"'.format(name),
    link_args: sim_link_args + '-Wl,-soname,libcuda.so.1',
    kwargs: sim_library,
  )
endforeach

sim_test = {'protocol': 'tap', 'suite': 'sim', 'timeout': 900}
test(
  'mutants',
  executable(
    'test_mutants', 'test_mutants.c',
    c_args: '-DMUTANT_DIR="@0@"'.format(meson.current_build_dir()),
    dependencies: [sim_framework, copy],
  ),
  depends: [cuda_sim, mutants],
  kwargs: sim_test,
)
test(
  'conformance',
  executable(
    'test_conformance',
    'conformance/ipc.c', 'conformance/kernels.c', 'conformance/memory.c', 'conformance/rig.c',
    'conformance/startup.c', 'conformance/streams.c', 'conformance/suite.c',
    dependencies: [sim_framework, copy],
  ),
  depends: cuda_sim,
  kwargs: sim_test,
)
