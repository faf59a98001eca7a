hx_part(
  USES base/options gpu gpu/topology kvstore engine/dist engine/hub engine/sched rpc/api rpc/events rpc/health
       rpc/http_api cluster
)
