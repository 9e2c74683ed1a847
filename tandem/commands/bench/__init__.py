"""`tandem bench`: load for any OpenAI endpoint. run.py ties the parts together."""
