# The daemon's own objects, with a thread that tells the size of their heap.
probed_daemon = executable(
  'tpierd-probed', 'heap_probe.c',
  objects: tpierd.extract_all_objects(recursive: false),
  dependencies: [daemon_core, libuv],
)

soak = executable(
  'test_soak',
  'channel_steps.c', 'copy_steps.c', 'gauges.c', 'heap_probe.c', 'key_steps.c', 'process_steps.c',
  'samples.c', 'test_soak.c', 'verdicts.c', 'worker.c',
  c_args: '-DHAVE_CUDA=@0@'.format(have_cuda.to_int()),
  link_with: support,
  dependencies: system_support,
)
soak_needs = [tpierd, probed_daemon, have_cuda ? cuda_sim : []]

test('soak', soak, depends: soak_needs, suite: 'soak', kwargs: tap)
alias_target('soak', soak, soak_needs)
