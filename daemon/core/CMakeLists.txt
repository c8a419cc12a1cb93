add_library(mb_core STATIC
  access.cc binding.cc broker.cc cases.cc charges.cc clients.cc contention.cc deadlock.cc
  domain_rules.cc domains.cc grants.cc hand_backs.cc inspector.cc invariants.cc ledger.cc
  name_waits.cc plan.cc pool.cc precedence.cc quotas.cc reclaimer.cc recorder.cc reissues.cc
  requests.cc restore.cc safety.cc saved.cc scribe.cc shared_reports.cc sharing.cc shelf.cc
  state.cc stock.cc unmanaged.cc wait_queue.cc wording.cc)
target_link_libraries(mb_core PUBLIC mb_common PRIVATE absl::flat_hash_map)
