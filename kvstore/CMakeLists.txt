foreach(part schema policy segment bucket index transfer context events)
  add_subdirectory(${part})
endforeach()
hx_part(USES base gpu tiers/common kvstore/schema kvstore/segment kvstore/bucket kvstore/index kvstore/transfer kvstore/context kvstore/events)
