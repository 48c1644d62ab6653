manuals = {'tpier': tpier_cli, 'tpierd': tpierd}
if have_bridge
  manuals += {'tpier-bridge': tpier_bridge}
endif

fill = find_program('fill.py')
foreach name, program : manuals
  custom_target(
    input: name + '.1.in',
    output: name + '.1',
    command: [fill, '@INPUT@', program, meson.project_version()],
    capture: true,
    install: true,
    install_dir: get_option('mandir') / 'man1',
  )
endforeach
