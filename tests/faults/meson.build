wrapping = []
foreach call : [
  'malloc', 'calloc', 'realloc', 'reallocarray', 'aligned_alloc', 'strdup', 'strndup', 'mmap64',
  'mprotect', 'madvise', 'memfd_create', 'ftruncate64', 'fallocate64', 'fcntl64', 'open64', 'fstat64',
  'eventfd', 'socket', 'socketpair', 'connect', 'accept4', 'getsockopt', 'send', 'sendmsg', 'recvmsg',
  'pthread_create',
] + (have_cuda ? ['driver_load'] : [])
  wrapping += '-Wl,--wrap=' + call
endforeach

faults = declare_dependency(
  sources: 'faults.c',
  compile_args: '-DHAVE_CUDA=@0@'.format(have_cuda.to_int()),
  link_args: wrapping,
  dependencies: have_cuda ? cuda_headers : [],
)

faulty_daemon = executable(
  'tpierd-faulty',
  objects: tpierd.extract_all_objects(recursive: false),
  dependencies: [faults, daemon_core, libuv],
)

test(
  'faults',
  executable('test_faults', 'test_faults.c', 'scenarios.c', link_with: support,
             dependencies: [faults, system_support]),
  depends: [test_needs, faulty_daemon],
  suite: 'faults',
  kwargs: tap,
)
