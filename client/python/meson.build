package_dir = python.get_install_dir() / 'tensorpier'
python_headers = '-isystem' + python.get_path('include')
cc.has_header('Python.h', args: python_headers, required: true)

subdir('tensorpier')
