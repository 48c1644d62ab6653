foreach name : ['demo', 'permute_weight']
  executable(name, name + '.c', dependencies: tpier_static)
endforeach
