# systemd looks in lib/, never in lib64/. The units name the programs without a path, which it finds
# under /usr and /usr/local.
install(DIRECTORY system user DESTINATION lib/systemd COMPONENT service)
install(FILES membroker.toml DESTINATION "${CMAKE_INSTALL_DOCDIR}/examples" COMPONENT service)
