# Every contender links the same compiled driver.
stage_driver = declare_dependency(
  link_whole: static_library('stage', 'c/stage.c', dependencies: util),
  dependencies: util,
)

stages = [
  executable('stage-futex', 'c/futex.c', dependencies: stage_driver),
  executable('stage-tensorpier', 'c/tensorpier.c', dependencies: [stage_driver, tpier_static]),
]

# iceoryx has no pkg-config file, and keeps its headers in a directory named for its version.
iceoryx_headers = run_command(
  'sh', '-c', 'ls -d /usr/include/iceoryx/v2.*/iceoryx_binding_c',
  check: false,
).stdout().split()
if iceoryx_headers.length() > 0
  stages += executable(
    'stage-iceoryx', 'c/iceoryx.c',
    c_args: '-isystem' + import('fs').parent(iceoryx_headers[-1]),
    dependencies: [stage_driver, cc.find_library('iceoryx_binding_c')],
  )
endif

alias_target('channel-stages', stages)
