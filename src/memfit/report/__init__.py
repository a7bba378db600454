"""What people read: plans as text and pictures, and progress. Nothing here knows PyTorch."""
