# For `outlast dev --endpoint-url` and `--database-url`. See docs/local.md.
services:
  localstack:
    image: localstack/localstack:stable
    ports:
      - "127.0.0.1:4566:4566"
    environment:
      LOCALSTACK_AUTH_TOKEN: "${LOCALSTACK_AUTH_TOKEN:?the image needs the token of an account}"
      SERVICES: sqs,s3,kms
      DISABLE_EVENTS: "1"

  postgres:
    image: postgres:16
    ports:
      - "127.0.0.1:5432:5432"
    environment:
      POSTGRES_USER: outlast
      POSTGRES_PASSWORD: outlast
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username outlast
      interval: 2s
      retries: 30
