foreach name : ['demo', 'permute_weight', 'stream']
  executable(name, name + '.c', dependencies: tpier_static)
endforeach
