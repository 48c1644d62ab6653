daemon_library = static_library(
  'daemon_core',
  'about.c', 'inspection.c',
  'block_request.c', 'channel.c', 'channel_end.c', 'copy_job.c', 'core.c', 'dispatch.c',
  'exchanges.c', 'key_waiters.c',
  'access.c', 'account.c', 'eviction.c', 'holders.c', 'janitor.c', 'key_changes.c',
  'gpu_pool.c', 'gpus.c', 'handle_alloc.c', 'handle_channel.c', 'handle_copy.c', 'heap.c',
  'holds.c', 'host_pool.c', 'keys.c', 'leases.c', 'lifeline.c', 'log.c', 'machine.c', 'memory.c',
  'peer.c', 'reports.c', 'ring_file.c', 'shared_file.c', 'stored_record.c', 'workers.c',
  'journal/checksum.c', 'journal/format.c', 'journal/journal.c', 'journal/receipts.c',
  'journal/replay.c', 'journal/segments.c', 'journal/store.c', 'journal/succession.c',
  have_systemd ? 'manager.c' : 'manager_absent.c',
  'gpu_limits.c', 'pinned_pool.c', 'supply.c',
  dependencies: copy,
)
daemon_core = declare_dependency(link_with: daemon_library, dependencies: [copy, dl])

# Debian gives the archive a name of its own.
libuv = for_wheel ? dependency('libuv-static', 'libuv', static: true) : dependency('libuv')

tpierd = executable(
  'tpierd',
  'listener.c', 'main.c', 'transport/link.c', 'transport/loop_memory.c', 'transport/server.c',
  dependencies: [daemon_core, libuv],
  install: true,
)
