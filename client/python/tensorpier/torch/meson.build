torch_sources = [
  '__init__.py', '_batches.py', '_context.py', '_loader.py', '_sharing.py', '_weights.py',
]
python.install_sources(torch_sources, subdir: 'tensorpier/torch')
foreach name : torch_sources
  python_package += import('fs').copyfile(name)
endforeach
