name: ecg
