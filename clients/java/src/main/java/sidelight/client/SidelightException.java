package sidelight.client;

/** Any failure of a call. Its message names the cause and the remedy. */
public final class SidelightException extends RuntimeException {
  private static final long serialVersionUID = 1;

  private final String code;

  SidelightException(String code, String message) {
    this(code, message, null);
  }

  SidelightException(String code, String message, Throwable cause) {
    super(message, cause);
    this.code = code;
  }

  static SidelightException invalid(String message) {
    return new SidelightException("INVALID_ARGUMENT", message);
  }

  static SidelightException interrupted(InterruptedException cause) {
    Thread.currentThread().interrupt();
    return new SidelightException("CANCELLED", "the thread was interrupted", cause);
  }

  /** The name of a gRPC code, such as {@code NOT_FOUND}. */
  public String code() {
    return code;
  }

  @Override
  public String toString() {
    return getClass().getName() + ": " + code + ": " + getMessage();
  }
}
