public_include = [include_directories('include'), status_include]
install_headers('include/tpier.h', 'include/tpier_versioned.h')

subdir('lib')
subdir('cli')
