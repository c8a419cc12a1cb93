membroker_test(messages_test SOURCES messages_test.cc LIBRARIES mb_messages)
