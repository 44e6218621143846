"""trainlib's speed beside a bare loop and other trainers. Run: python -m benchmarks.speed"""
