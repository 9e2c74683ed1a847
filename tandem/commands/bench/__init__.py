"""`tandem bench`: a load generator for any OpenAI endpoint. Start reading at run.py."""
