add_library(mb_core STATIC
  api/settings.cc
  ledger/ledger.cc
  model/access.cc model/allotments.cc model/core_state.cc model/domain_rules.cc
  model/event_recorder.cc model/journal_state.cc model/pool.cc model/spill_rules.cc
  memory/allotment_limits.cc memory/pending_opens.cc memory/segment_cache.cc
  memory/shared_buffer_table.cc memory/unmanaged_memory.cc
  reclaim/evictable_buffer_source.cc reclaim/pressure_tracker.cc reclaim/reclaimer.cc
  reclaim/spill_source.cc reclaim/spill_tracker.cc reclaim/turns.cc
  admission/bankers_check.cc admission/burst_precedence.cc admission/contention.cc
  admission/deadlock_detector.cc admission/drain_check.cc admission/job_binding.cc
  admission/obstacle_finder.cc admission/queue_margins.cc admission/wait_queue.cc
  admission/working_sets.cc
  explain/diagnosis.cc explain/diagnosis_format.cc explain/holder.cc explain/obstruction.cc
  explain/remedy.cc explain/wait_cause.cc
  domains/desired_config.cc domains/domains.cc
  requests/charges.cc requests/clients.cc requests/grants.cc requests/hand_backs.cc
  requests/quotas.cc requests/reissues.cc requests/requests.cc requests/shared_buffer_requests.cc
  requests/suspensions.cc
  status/inspector.cc status/invariants.cc status/shared_reports.cc status/status_report.cc
  broker.cc journal_writer.cc parts.cc restore.cc)
target_link_libraries(mb_core PUBLIC mb_common PRIVATE mb_proto absl::flat_hash_map)
# Keeps protobuf's headers away from the other files.
set_source_files_properties(status/status_report.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
