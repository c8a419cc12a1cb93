# What needs neither gRPC nor protobuf.
add_library(mb_server_base STATIC
  acceptor.cc accounts.cc allotment.cc call_meter.cc call_queue.cc config.cc config_value.cc
  device_health.cc discovery.cc domain_news.cc doorman.cc event_loop.cc evictor.cc idle_watch.cc
  file_watch.cc inflation.cc instance.cc listen_address.cc listener_spec.cc log.cc log_stream.cc
  process_marker.cc process_table.cc recovery.cc relay.cc reload_request.cc reloader.cc setup.cc
  supervisor.cc systemd.cc)
target_link_libraries(mb_server_base
  PUBLIC mb_core mb_device mb_state
  PRIVATE tomlplusplus::tomlplusplus ZLIB::ZLIB)

add_library(mb_metrics STATIC http_server.cc metric_counts.cc metric_gauges.cc metrics.cc)
target_link_libraries(mb_metrics
  PUBLIC mb_server_base
  PRIVATE "${PROMETHEUS_LIBRARY}" "${CIVETWEB_LIBRARY}")

add_executable(membrokerd
  admin_service.cc broker_service.cc buffer_descriptors.cc client_links.cc connections.cc
  daemon.cc descriptor_server.cc device_set.cc direct_call.cc event_log.cc listener_service.cc
  listeners.cc main.cc request_size.cc shared_service.cc transport.cc wire.cc)
target_link_libraries(membrokerd PRIVATE
  mb_server_base mb_grpc mb_health_descriptor CLI11::CLI11 "${GRPC_REFLECTION_LIBRARY}")
target_link_libraries(membrokerd PRIVATE mb_metrics)
# Parsing seven flags once is not worth the time that optimising CLI11 takes.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

install(TARGETS membrokerd)
