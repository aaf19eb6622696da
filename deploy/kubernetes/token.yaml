# The API's bearer token. Create this once, then fill it in as docs/deploy.md shows.
# While it is empty, traind makes a token of its own, in the run directory.
apiVersion: v1
kind: Secret
metadata:
  name: traind-token
type: Opaque
stringData:
  token: ""
