add_library(mb_pattern STATIC pattern.cc)
target_link_libraries(mb_pattern PUBLIC mb_common)

add_library(mb_buffer_pattern STATIC buffer_pattern.cc)
target_link_libraries(mb_buffer_pattern PUBLIC mb_pattern membroker::membroker)

add_executable(membroker_cli
  admin_client.cc buffer_copy.cc buffer_list.cc checklist.cc command_line.cc daemon_socket.cc
  demo.cc demo_server.cc demo_stage.cc device_choice.cc doctor.cc doctor_driver.cc domain.cc
  env.cc event_filter.cc event_printer.cc events.cc flags.cc group_witness.cc hold.cc
  interrupts.cc job.cc json.cc listener.cc main.cc names.cc output.cc own_daemon.cc
  perfetto_trace.cc programs.cc progress_bar.cc replay.cc restarts.cc ring_file.cc run.cc
  shim_environment.cc status.cc status_text.cc streams.cc subprocess.cc supervisor.cc top/feed.cc
  top/grid.cc top/sections.cc top/terminal.cc top/top.cc top/view.cc user_files.cc
  why_and_evict.cc)
target_link_libraries(membroker_cli PRIVATE absl::time mb_trace)
set_source_files_properties(shim_environment.cc PROPERTIES
  COMPILE_DEFINITIONS "MEMBROKER_LIBDIR=\"${CMAKE_INSTALL_LIBDIR}\"")
target_link_libraries(membroker_cli PRIVATE
  mb_buffer_pattern mb_grpc CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(membroker_cli PROPERTIES
  OUTPUT_NAME membroker INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
# Optimising CLI11 takes long, and it runs once.
set_source_files_properties(command_line.cc PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS membroker_cli)
