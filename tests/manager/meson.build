stand_in_manager = executable('stand-in-manager', 'main.c', include_directories: root_include)
