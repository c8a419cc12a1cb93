# The daemon and the device plugin. From the repository's root:
#   docker build --file deploy/Dockerfile --tag membroker:0.1.0 .
# The image has no CUDA: NVIDIA's container toolkit mounts the node's driver.

FROM debian:12-slim AS package
WORKDIR /source
COPY . .
RUN ./dev package

FROM debian:12-slim AS installed
# A copy rather than a mount, which the legacy builder of Debian 12's docker.io lacks.
COPY --from=package /source/build/package /package
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        /package/membroker_*.deb \
    && rm -rf /package /var/lib/apt/lists/*

# What the plugin gives to other containers.
FROM installed AS libraries
COPY scripts/container-libraries.sh scripts/libraries.sh /scripts/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends binutils patchelf \
    && /scripts/container-libraries.sh /usr/lib /container

FROM installed
COPY --from=libraries /container /usr/lib/membroker/container
CMD ["membrokerd"]
