# systemd finds user units under any data directory, ~/.local/share among them.
user_unit_dir = get_option('datadir') / 'systemd/user'
system_unit_dir = 'lib/systemd/system'

unit_settings = {'bindir': get_option('prefix') / get_option('bindir'), 'store_room': 4096}

foreach name, directory : {'tensorpier': user_unit_dir, 'tensorpier@': system_unit_dir}
  install_data(name + '.socket', install_dir: directory)
  configure_file(
    input: name + '.service.in',
    output: name + '.service',
    configuration: unit_settings,
    install_dir: directory,
  )
endforeach

if have_bridge
  configure_file(
    input: 'tensorpier-bridge@.service.in',
    output: 'tensorpier-bridge@.service',
    configuration: unit_settings,
    install_dir: system_unit_dir,
  )
endif
