add_library(mb_grpc_session STATIC session.cc)
target_link_libraries(mb_grpc_session PUBLIC mb_common PRIVATE "${NGHTTP2_ARCHIVE}")
