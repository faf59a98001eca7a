foreach(part schema policy segment index transfer context events)
  add_subdirectory(${part})
endforeach()
hx_part(USES base gpu tiers/common kvstore/schema kvstore/segment kvstore/index kvstore/transfer kvstore/context kvstore/events)
