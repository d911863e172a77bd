"""Runs, models and data in a bucket: Amazon's S3 and its likes, Google's, or Hugging Face's."""
