FROM python:3.12-slim

ARG EXTRAS=postgres,tflite
ARG DEBIAN_PACKAGES=""
# For a card that the default torch no longer supports, such as a TITAN X.
ARG TORCH_INDEX=""
ARG TORCH="torch<2.15"

RUN if [ -n "$DEBIAN_PACKAGES" ]; then \
      apt-get update && apt-get install -y --no-install-recommends $DEBIAN_PACKAGES \
      && rm -rf /var/lib/apt/lists/*; fi
RUN if [ -n "$TORCH_INDEX" ]; then pip install --no-cache-dir --index-url "$TORCH_INDEX" "$TORCH"; fi

COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRAS]" \
    && useradd --create-home --uid 10001 latlab \
    && install -d -o latlab /locks /home/latlab/.android

USER latlab
WORKDIR /home/latlab
ENV LATLAB_LOCK_DIR=/locks
ENTRYPOINT ["latlab"]
