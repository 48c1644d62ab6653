core_sources = []
foreach name : [
  'arguments', 'buffer', 'capture_guard', 'channel', 'connection', 'copies', 'errors', 'export',
  'import', 'indexing', 'interruption', 'kernels', 'module', 'ndarray', 'record', 'reports',
  'request', 'view',
]
  core_sources += '../core/@0@.c'.format(name)
endforeach

# By hand, since Debian 12's meson predates `limited_api`.
python_package = [shared_module(
  '_core', core_sources,
  name_prefix: '',
  name_suffix: 'abi3.so',
  c_args: ['-DPy_LIMITED_API=0x030b0000', python_headers],
  gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,--exclude-libs,ALL',
  dependencies: tpier_static,
  install: true,
  install_dir: package_dir,
  install_tag: 'python-runtime',
)]

package_sources = [
  '__init__.py', '_channels.py', '_core.pyi', '_daemon.py', '_errors.py', '_inputs.py', '_jobs.py',
  '_leaving.py', '_names.py', '_pickling.py', '_pier.py', '_tensor.py', '_terms.py', '_values.py',
  '_capture.py', '_cuda_array.py', '_kernels.py', '_streams.py', '_awaiting.py', '_objects.py', '_placing.py', '_queue.py',
  'py.typed',
]
package_sources += '../../include/tpier_mdspan.hpp' # for kernels that Python compiles
python.install_sources(package_sources, subdir: 'tensorpier')

# These copies make the build directory importable.
foreach name : package_sources
  python_package += import('fs').copyfile(name)
endforeach
subdir('torch')
alias_target('python', python_package)
