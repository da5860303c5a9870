from .launching import train as train
