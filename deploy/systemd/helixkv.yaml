# Any option of `helixkv serve --help` may be set here.
listen: 127.0.0.1:7470
http: 127.0.0.1:7471
# Another directory needs ReadWritePaths= in `systemctl edit helixkv`.
data-dir: /var/lib/helixkv/data
dram: 1GiB
disk: 10GB
