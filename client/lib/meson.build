tpier_whole = static_library(
  'tpier_whole',
  'admin.c', 'arguments.c', 'autostart.c', 'block.c', 'call.c', 'capture_guard.c', 'connection.c',
  'copy.c', 'copy_on_write.c', 'dlpack.c', 'full_name.c', 'inspection.c', 'ipc.c', 'job.c',
  'key_changes.c', 'keys.c', 'ledger.c', 'local_copy.c', 'local_engine.c', 'names.c', 'openings.c',
  'ordering.c', 'outgoing.c', 'pinning.c', 'process.c', 'reaper.c', 'record.c', 'rejoin.c',
  'remote_copy.c', 'span.c', 'tensor.c', 'terms.c', 'tray.c', 'trust.c', 'views.c', 'windows.c',
  'channel/anchor.c', 'channel/end.c', 'channel/loan.c', 'channel/receiver.c', 'channel/request.c',
  'channel/reserve.c', 'channel/send.c', 'channel/sender.c', 'channel/stock.c', 'channel/unpack.c',
  'channel/wait.c', 'channel/watch.c',
  c_args: '-DTPIER_BINDIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
  include_directories: public_include,
  dependencies: copy,
  link_whole: [copy_library, gpu_library, proto_library, util_library],
  kwargs: internal_library,
)

tpier_archive = custom_target(
  input: tpier_whole,
  output: 'libtpier.a',
  command: [
    find_program('seal-archive.sh'), '@OUTPUT@', '@INPUT@', find_program('objcopy'),
    find_program('ar'), cc.cmd_array(),
  ],
  install: not for_wheel,
  install_dir: get_option('libdir'),
)

tpier_static = declare_dependency(
  link_with: tpier_archive,
  include_directories: public_include,
  dependencies: [dlpack, threads, dl],
)

if for_wheel
  subdir_done()
endif

# nodelete: the fork handlers and the reaper's thread must outlast a dlclose().
shared_library(
  'tpier',
  link_whole: tpier_whole,
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'libtpier.map', '-Wl,-z,nodelete'],
  link_depends: 'libtpier.map',
  dependencies: [threads, dl],
  version: meson.project_version(),
  soversion: 0,
  install: true,
)

install_headers(
  '../include/tpier.h', '../include/tpier_mdspan.hpp', '../include/tpier_versioned.h', status_header,
)
import('pkgconfig').generate(
  name: 'tpier',
  description: 'Exchange DLPack tensors between processes without copying',
  libraries: ['-L${libdir}', '-ltpier'],
  libraries_private: '-pthread',
)
