# These do no I/O, and the fuzzer builds them too.
bridge_parsers = files('contents.c', 'handshake.c', 'route.c', 'wire.c')

tpier_bridge = executable(
  'tpier-bridge',
  bridge_parsers,
  'channel_sink.c', 'channel_source.c', 'client.c', 'fabric.c', 'flow.c', 'key_sink.c',
  'key_source.c', 'link.c', 'log.c', 'main.c', 'net.c', 'payload.c', 'pipe.c', 'pump.c', 'server.c',
  'settings.c',
  dependencies: [tpier_static, util, ucx, sodium],
  install: true,
)
