# BASE is any Debian image that has python3.
ARG BASE
FROM $BASE
RUN useradd --create-home dev
COPY --chown=dev project /repo
WORKDIR /repo
USER dev
