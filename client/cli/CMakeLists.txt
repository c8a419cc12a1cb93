add_library(mb_pattern STATIC pattern/pattern.cc)
target_link_libraries(mb_pattern PUBLIC mb_common)

add_library(mb_buffer_pattern STATIC pattern/buffer_pattern.cc)
target_link_libraries(mb_buffer_pattern PUBLIC mb_pattern membroker::membroker)

add_executable(membroker_cli
  base/enum_names.cc base/flags.cc base/holder_rows.cc base/interrupts.cc base/json.cc
  base/output.cc base/programs.cc base/progress_bar.cc base/refusal_words.cc base/status_util.cc
  base/user_files.cc
  rpc/admin_client.cc rpc/blocking_call.cc rpc/daemon_liveness.cc rpc/daemon_socket.cc
  rpc/device_selection.cc rpc/gpu_visibility.cc
  admin/domain.cc admin/holder_table.cc admin/listener.cc admin/past_requests.cc
  admin/status.cc admin/subject.cc admin/suspend.cc admin/why_and_evict.cc
  events/event_filter.cc events/event_printer.cc events/events.cc events/perfetto_trace.cc
  events/ring_file.cc
  buffer/buffer_copy.cc buffer/buffer_list.cc
  workloads/hold.cc workloads/replay.cc workloads/snapshot.cc workloads/streams.cc
  demo/demo.cc demo/demo_gpu.cc demo/demo_programs.cc demo/demo_sandbox.cc demo/demo_server.cc
  demo/subprocess.cc
  run/env.cc run/framework_defaults.cc run/group_signal_detector.cc run/job.cc run/job_holder.cc run/job_reporter.cc
  run/own_daemon.cc run/run.cc run/shim_environment.cc run/signals.cc run/supervisor.cc
  container/container.cc
  slurm/config_lines.cc slurm/shard_room.cc slurm/shard_settings.cc slurm/slurm_queries.cc
  slurm/task_holder.cc slurm/task_prolog.cc
  doctor/checklist.cc doctor/doctor.cc doctor/driver_checks.cc doctor/hardware_checks.cc
  doctor/slurm_checks.cc
  top/sections.cc top/snapshot_poller.cc top/terminal.cc top/text_layout.cc top/top.cc top/view.cc
  command_line.cc main.cc)
target_link_libraries(membroker_cli PRIVATE absl::time mb_toml mb_trace)
set_source_files_properties(run/shim_environment.cc PROPERTIES
  COMPILE_DEFINITIONS "MEMBROKER_LIBDIR=\"${CMAKE_INSTALL_LIBDIR}\"")
target_link_libraries(membroker_cli PRIVATE
  mb_buffer_pattern mb_grpc_session mb_proto CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(membroker_cli PROPERTIES
  OUTPUT_NAME membroker INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
# Optimising CLI11 takes long, and it runs once.
set_source_files_properties(command_line.cc PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS membroker_cli)
