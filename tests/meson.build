runner = declare_dependency(
  link_with: static_library(
    'runner', 'support/random.c', 'support/runner.c',
    include_directories: root_include, dependencies: check,
  ),
  include_directories: root_include,
  dependencies: check,
)

simulator = []
test_needs = [tpierd, stand_in_manager]
if have_cuda
  subdir('sim')
  simulator = sim_framework
  test_needs += cuda_sim
endif

pairs = static_library('pairs', 'support/pairs.c', dependencies: [runner, proto])
tap = {'protocol': 'tap', 'timeout': 1800}

foreach name, sources : {
  'core': 'unit/test_core.c',
  'core_model': [
    'unit/core_model/channel_steps.c', 'unit/core_model/channels.c', 'unit/core_model/key_steps.c',
    'unit/core_model/model.c', 'unit/core_model/process_steps.c',
    'unit/core_model/test_core_model.c',
  ],
}
  test(
    name,
    executable('test_' + name, sources, 'support/core_rig.c', dependencies: [runner, daemon_core]),
    suite: 'unit',
    kwargs: tap,
  )
endforeach

# These files again, with a hook that counts their steps. They go before the core's own.
counted = []
foreach name : [
  'channel', 'channel_end', 'core', 'dispatch', 'eviction', 'exchanges', 'heap', 'holds',
  'inspection', 'key_changes', 'key_waiters', 'keys', 'leases', 'memory', 'peer', 'stored_record',
]
  counted += files('../daemon/@0@.c'.format(name))
endforeach
test(
  'growth',
  executable(
    'test_growth', 'unit/test_growth.c', 'support/core_rig.c',
    link_whole: static_library('counted', counted, c_args: '-fsanitize-coverage=trace-pc',
                               dependencies: copy),
    dependencies: [runner, daemon_core],
  ),
  suite: 'unit',
  kwargs: tap,
)

foreach name : ['batch', 'engine', 'geometry', 'heap', 'machine', 'text', 'wire']
  test(
    name,
    executable('test_' + name, 'unit/test_@0@.c'.format(name), link_with: pairs,
               c_args: '-DGOLDEN_FILE="@0@/unit/wire-v1.golden"'.format(meson.current_source_dir()),
               dependencies: [runner, daemon_core]),
    suite: 'unit',
    kwargs: tap,
  )
endforeach

golden_journal = '-DGOLDEN_JOURNAL="@0@/unit/journal-v1.golden"'.format(meson.current_source_dir())
test(
  'journal_format',
  executable('test_journal_format', 'unit/test_journal_format.c', c_args: golden_journal,
             dependencies: [runner, daemon_core]),
  suite: 'unit',
  kwargs: tap,
)

if have_bridge
  test(
    'bridge_parsers',
    executable('test_bridge_parsers', 'unit/test_bridge_parsers.c', bridge_parsers,
               dependencies: [runner, util, sodium, dlpack], include_directories: public_include),
    suite: 'unit',
    kwargs: tap,
  )
endif

test(
  'kernels',
  executable(
    'test_kernels',
    'kernels/conversions.c', 'kernels/layouts.c', 'kernels/main.c', 'kernels/trial.c',
    'support/pairs.c', 'support/random.c',
    dependencies: copy,
  ),
  suite: 'unit',
  kwargs: tap,
)

# These link the library before it is sealed, so that a test's own frames share its error message.
system_support = declare_dependency(
  link_with: [tpier_whole, pairs],
  compile_args: '-DTPIERD=find_built("daemon/tpierd")',
  include_directories: public_include,
  dependencies: [runner, simulator, copy],
)
support = static_library(
  'support', 'support/channels.c', 'support/daemon.c', 'support/places.c', 'support/raw.c',
  'support/gpu_work.c', 'support/manager.c', have_cuda ? 'support/stalls.c' : [],
  c_args: '-DHAVE_SYSTEMD=@0@'.format(have_systemd.to_int()),
  dependencies: system_support,
)
link_args = {'channel_costs': '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray'}
foreach name : [
  'random_copies', 'copy_cases', 'kill', 'bad_frames', 'dlpack', 'fork', 'gpu', 'keys', 'lifecycle',
  'memory', 'views', 'copy_many', 'copy_frames', 'jobs', 'channels', 'channel_lifetimes',
  'channel_kills', 'channel_scribbles', 'channel_threads', 'channel_costs', 'channel_gpu',
  'requests', 'anchors', 'channel_polling', 'inspection',
  'gpu_lifetimes', 'pinned', 'several_gpus',
  'restart', 'restart_gpu', 'restart_kills', 'journal', 'reconnect',
  'access', 'budgets', 'eviction', 'key_changes',
] + (have_cuda ? ['gpu_capture', 'gpu_ordering'] : [])
  test(
    name,
    executable('test_' + name, 'system/test_@0@.c'.format(name), link_with: support,
               c_args: name == 'journal' ? golden_journal : [],
               link_args: link_args.get(name, []),
               dependencies: [system_support, name == 'journal' ? daemon_core : []]),
    depends: test_needs,
    priority: name in ['random_copies', 'copy_cases', 'kill'] ? 1 : 0, # the longest start first
    suite: 'system',
    kwargs: tap,
  )
endforeach

test(
  'limits',
  executable(
    'test_limits',
    'limits/channels.c', 'limits/connections.c', 'limits/dimensions.c', 'limits/frames.c',
    'limits/limits.c', 'limits/names.c', 'limits/records.c',
    link_with: support,
    dependencies: system_support,
  ),
  depends: test_needs,
  suite: 'system',
  kwargs: tap,
)

subdir('faults')
subdir('soak')

if have_cuda
  test(
    'mdspan',
    executable('test_mdspan', 'system/test_mdspan.cpp', link_with: support,
               cpp_args: '-Wno-missing-field-initializers',
               dependencies: [system_support, cuda_headers]),
    depends: test_needs,
    suite: 'system',
    kwargs: tap,
  )
endif

subdir('fuzz')
