add_subdirectory(core)
add_subdirectory(device)
add_subdirectory(state)
add_subdirectory(server)
