add_library(mb_core STATIC
  binding.cc broker.cc cases.cc charges.cc clients.cc contention.cc deadlock.cc domain_rules.cc
  domains.cc grants.cc inspector.cc invariants.cc ledger.cc pool.cc precedence.cc reclaimer.cc
  recorder.cc requests.cc safety.cc state.cc stock.cc unmanaged.cc wait_queue.cc wording.cc)
target_sources(mb_core PRIVATE name_waits.cc shared_reports.cc sharing.cc shelf.cc)
target_sources(mb_core PRIVATE hand_backs.cc reissues.cc restore.cc saved.cc scribe.cc)
target_sources(mb_core PRIVATE plan.cc)
target_sources(mb_core PRIVATE access.cc quotas.cc)
target_link_libraries(mb_core PUBLIC mb_common PRIVATE absl::flat_hash_map)
