# From the repository's root: docker build -f deploy/docker/Dockerfile -t helixkv .
ARG BASE=debian:12-slim

FROM ${BASE} AS build
COPY . /src
RUN /src/run package

FROM ${BASE}
COPY --from=build /src/build/helixkv_*.deb /tmp/
# A fixed id, for volumes.
RUN useradd --uid 7470 --user-group --home-dir /var/lib/helixkv --create-home --skel /dev/null --shell /usr/sbin/nologin helixkv \
    && install -d -o helixkv -g helixkv /run/helixkv \
    && apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates /tmp/helixkv_*.deb \
    && rm -rf /var/lib/apt/lists /tmp/*.deb
USER 7470
ENV HOME=/var/lib/helixkv HELIXKV_DATA_DIR=/var/lib/helixkv/data
VOLUME /var/lib/helixkv
EXPOSE 7470 7471
ENTRYPOINT ["helixkv"]
CMD ["serve"]
