runner = declare_dependency(
  link_with: static_library(
    'runner', 'support/runner.c', include_directories: root_include, dependencies: check,
  ),
  include_directories: root_include,
  dependencies: check,
)

if have_cuda
  subdir('sim')
endif
