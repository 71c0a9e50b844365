"""The units that work behind a thread's back: copy engines and tensor cores."""
