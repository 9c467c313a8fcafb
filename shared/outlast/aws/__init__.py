"""SQS, EventBridge Scheduler and S3 behind the engine's ports."""
